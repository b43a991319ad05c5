"""Finding the step, and then the line of code, that gave a NaN or an infinity."""
