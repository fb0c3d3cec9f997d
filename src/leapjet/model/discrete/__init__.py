"""This package finds the supports of a model's discrete unknowns, and what depends on them.

A *site* is one entry of a discrete unknown. All that is concluded here is proven from the graph,
for the data as it is now; where there is no proof, the sites are updated one at a time.
"""
