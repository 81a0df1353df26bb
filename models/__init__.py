"""Networks and recipes. Each recipe is a module that `--config` can name, as yours can be."""
