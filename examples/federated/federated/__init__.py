"""A Flower app: clients with skewed shares of a data set train one set of artifacts."""
