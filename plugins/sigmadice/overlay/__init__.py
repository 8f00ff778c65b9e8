"""The overlay: a config that adds uncertainty to a *host*, a bundle that sigmadice did not write."""
