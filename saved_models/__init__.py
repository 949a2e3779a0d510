"""Model folders on disk: finding, downloading, reading, writing and checking them."""
