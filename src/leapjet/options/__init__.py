"""The numbers that tune each mechanism, as one frozen type of options for each.

None is an argument of a public call. Changing one can change the draws that a seed gives.
"""
