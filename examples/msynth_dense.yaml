# A data set file: give its path wherever a data set is asked for.
path: ../data/msynth
subset: {breast_density: dense, dose: all, lesion_size: [5.0, 7.0], lesion_density: 1.06}
threshold: 42
