import tempfile
import unittest

from curve import recipe

from tpu_trainer import Estimator


class RecipeTest(unittest.TestCase):
    def test_it_fits_points_that_it_has_not_seen(self):
        model_dir = self.enterContext(tempfile.TemporaryDirectory())
        estimator = Estimator(recipe.model_fn, model_dir, params=recipe.params)
        estimator.train(recipe.train_input_fn, max_steps=recipe.params["train_steps"])
        # Always answering 0 would score 0.6.
        self.assertLess(estimator.evaluate(recipe.eval_input_fn)["loss"], 0.05)


if __name__ == "__main__":
    unittest.main()
