"""Loading a model onto a back end, and running it as warm graphs or programs."""
