"""What is known of samples, whatever they hold: labels, digests, hold-outs and omissions."""
