# The synthetic-data study on the paper's own data sets, each as it is downloaded and unpacked.
#   sigmadice study examples/inbreast_msynth.yaml --out runs/inbreast --dry-run
patient: ../data/inbreast    # holds AllDICOMs and AllXML
synthetic: ../data/msynth    # the paper's subset is the default; msynth_dense.yaml shows how to take another
scenarios: [limited, addition, replacement]
levels: [25, 50, 75, 100]
splits: [0, 1, 2]
seeds: [0, 1, 2]
passes: 20
negatives: exclude
# These are our choices, sized for one GPU. At this spacing a whole breast is about 400 pixels tall.
train: {spacing: [0.56, 0.56], capacity: large, steps: 4000}
