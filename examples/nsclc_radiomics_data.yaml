# NSCLC-Radiomics as The Cancer Imaging Archive delivers it. First run
#   sigmadice inspect examples/nsclc_radiomics_data.yaml
# and list under `exclude` any patient whose series lacks a slice or the structure.
path: ../data/NSCLC-Radiomics
structures: [GTV-1]
exclude: []
