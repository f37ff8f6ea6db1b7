/* Written by opencute. Link with mark.so, or with mark.o and -lm -ldl -lpthread. */
#ifndef OPENCUTE_mark_H
#define OPENCUTE_mark_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Runs the variant that takes these tensors, on their device. A GPU is not waited for.
 * Returns 0, or else -1 and sets mark_last_error(). Strides count elements. */
int mark_launch(
    const void *x_tensor, /* a DLTensor */
    const void *y_tensor /* a DLTensor, which is written */);

/* Why this thread's last failed call failed. The text lasts until another fails. */
const char *mark_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
