"""Reading of DICOM series, planar images, RTSTRUCT and SEG. Imported only when a data set has such files."""
