"""What a recording says about the native heap."""
