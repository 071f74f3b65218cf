"""Keep millions of images on disk and crop them at memory speed."""
