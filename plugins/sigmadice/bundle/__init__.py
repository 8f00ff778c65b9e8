"""The functions and classes that the built-in bundles' configs call. Stored configs fix their names."""
