"""What `ray.util.sgd.tf` held, before Ray removed it."""
