/* A stand-in for the driver's NVML, which the real binding loads. A UUID such as "GPU-0x44-2" has the throttle
   reasons and the uncorrected ECC errors that its GPU reports. The numbers are those of nvml.h. */
#include <stdio.h>

enum { SUCCESS, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
static unsigned long long reasons, errors;

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
const char *nvmlErrorString(int code) { return "an error"; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **gpu) {
  return sscanf(uuid, "GPU-%llx-%llu", &reasons, &errors) == 2 ? SUCCESS : NOT_FOUND;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(void *gpu, unsigned long long *out) { *out = reasons; return SUCCESS; }
int nvmlDeviceGetClockInfo(void *gpu, int type, unsigned *mhz) { *mhz = type == 1 ? 1410 : type == 2 ? 2619 : 0; return SUCCESS; }
int nvmlDeviceGetMaxClockInfo(void *gpu, int type, unsigned *mhz) { *mhz = type == 1 ? 1980 : 0; return SUCCESS; }
int nvmlDeviceGetTemperature(void *gpu, int sensor, unsigned *celsius) { *celsius = 87; return SUCCESS; }
int nvmlDeviceGetPowerUsage(void *gpu, unsigned *milliwatts) { *milliwatts = 698500; return SUCCESS; }
int nvmlDeviceGetEnforcedPowerLimit(void *gpu, unsigned *milliwatts) { return NOT_SUPPORTED; }
int nvmlDeviceGetTotalEccErrors(void *gpu, int is_uncorrected, int is_aggregate, unsigned long long *count) {
  *count = is_aggregate ? 99 : is_uncorrected ? errors : 5;
  return SUCCESS;
}
struct fabric { unsigned char cluster[16]; int status; unsigned clique; unsigned char state; };
int nvmlDeviceGetGpuFabricInfo(void *gpu, struct fabric *out) { /* only a GPU with errors is in a rack */
  out->cluster[15] = errors, out->clique = 7, out->state = 3;
  return SUCCESS;
}
int nvmlDeviceGetRemappedRows(void *gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
  *corrected = 1, *uncorrected = errors, *pending = errors > 0, *failed = 0;
  return SUCCESS;
}
