/* Written by opencute. Link with scale.so, or with scale.o and -lm -ldl -lpthread. */
#ifndef OPENCUTE_scale_H
#define OPENCUTE_scale_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Checks its arguments and runs its kernels on the CPU, to their end.
 * Returns 0, or else -1 and sets scale_last_error(). Strides count elements. */
int scale_launch(
    const void *x_data, /* Float32, shape (3), strides (1), aligned to 4 bytes */
    void *y_data, /* Float32, shape (3), strides (1), aligned to 4 bytes */
    int64_t terms_0_value, /* Int32 */
    int64_t terms_1_value, /* Int32 */
    double factor_value /* Float32 */);

/* Why this thread's last failed call failed. The text lasts until another fails. */
const char *scale_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
