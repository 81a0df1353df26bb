"""From Hugging Face's BERT to the files that the scripts of google-research/bert read."""
