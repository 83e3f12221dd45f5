"""What a result tells its reader beyond the fault: TensorRT's limits, AutoCast's options, other versions."""
