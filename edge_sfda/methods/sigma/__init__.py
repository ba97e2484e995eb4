"""SIGMA: aligning a labelled and an unlabelled domain by matching graphs of their features.

From Li, Liu and Yuan, "SIGMA: Semantic-complete Graph Matching for Domain Adaptive Object Detection", CVPR 2022.
docs/training.md lists the thirteen steps, and the numbers in these files are theirs.
"""
