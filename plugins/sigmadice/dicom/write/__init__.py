"""Writing of DICOM objects: SEG, RTSTRUCT, Parametric Map and the structured report."""
