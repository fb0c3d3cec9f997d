"""What a model's graph shows about its discrete unknowns: their support, and who depends on whom.

A *site* is one entry of a discrete unknown. All that is concluded here is proven from the graph,
for the data as it is now; where there is no proof, the sites are updated one at a time.
"""
