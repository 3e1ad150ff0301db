"""What every stage shares: the pool of boxes that it works on, its layout, and the stage's interface."""
