"""The data of a recipe that declares `images`, in place of input functions of its own."""
