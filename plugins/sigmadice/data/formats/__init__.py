"""One module per image file format. Readers keep the stored type, and check the size before allocating."""
