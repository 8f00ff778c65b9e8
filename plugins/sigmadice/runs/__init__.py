"""The run directory: the tables and maps that evaluation, inference, an overlay, nnU-Net and `score` all write."""
