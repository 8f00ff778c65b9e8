"""Which cases a person must check: predicted quality, its conformal bound, and unusual inputs. Imports no torch."""
