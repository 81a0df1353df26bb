"""Networks and recipes. Each recipe is an ordinary `model_fn`, with the settings that suit it."""
