"""A model's weights alone, with no manager: finding them in any source, loading and averaging."""
