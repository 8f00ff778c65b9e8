"""Simulated mammograms with a mass each: a compressed breast, a mass, and the X-ray image of both."""
