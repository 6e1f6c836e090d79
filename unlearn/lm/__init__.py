"""Language-model mechanics: load, encode, pack, score, generate and export."""
