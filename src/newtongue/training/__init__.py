"""Planning and running training stages."""
