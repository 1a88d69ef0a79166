"""What a decode step asks of an accelerator, counted on the stand-ins."""
