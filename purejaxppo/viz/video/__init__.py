"""An episode as a video: playing it, drawing each step, and encoding the frames."""
