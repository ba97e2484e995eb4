"""Reading the files of `torch.save` without running anything in them."""
