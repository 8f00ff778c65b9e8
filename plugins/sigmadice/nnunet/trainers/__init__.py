"""Trainers that nnU-Net finds when `nnUNet_extTrainer` names this directory. It imports each file by its stem."""
