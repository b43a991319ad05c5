"""What stands between a policy and a real robot: latency, a slower controller, noisy sensors."""
