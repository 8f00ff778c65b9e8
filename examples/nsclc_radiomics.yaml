# The SDE U-Net paper's experiment on NSCLC-Radiomics: the primary tumour, slice by slice.
#   sigmadice compare examples/nsclc_radiomics.yaml --out runs/nsclc
data: nsclc_radiomics_data.yaml
structures: [GTV-1]
seeds: [0, 1, 2]
train: {spatial_dims: 2}
