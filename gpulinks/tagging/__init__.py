"""Image tagging: descriptors, clustering, the term network and tag ranking.

Shapes in this package use N for image rows, P for unique images (near-duplicates merged), C for clusters,
S for sentences, T for the terms of the network, and W for those terms plus a shard's out-of-vocabulary terms.
"""
