"""Changes to images and their boxes."""
