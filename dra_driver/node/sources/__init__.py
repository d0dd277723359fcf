"""Outside opinions of GPU health. They can add faults and clear their own, never NVML's."""
