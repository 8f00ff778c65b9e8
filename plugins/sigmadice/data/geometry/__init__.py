"""Images with their affines, voxel grids, resampling and crop windows."""
