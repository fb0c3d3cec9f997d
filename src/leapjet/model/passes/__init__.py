"""The passes over a model's graphs. `model/pipeline.py` lists them, and is their only caller."""
