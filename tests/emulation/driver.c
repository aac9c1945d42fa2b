/* What autograd's engine asks of the driver before a backward pass. */

/* c10::cuda::device_count(). It is 0 until the emulation is installed. */
int emulated_devices = 0;
signed char _ZN3c104cuda12device_countEv(void) { return emulated_devices; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = 1;
    return 0;
}
