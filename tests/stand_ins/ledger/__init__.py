"""What a decode step and a training pass ask of an accelerator, counted on the stand-ins."""
