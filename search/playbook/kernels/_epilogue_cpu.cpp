// A convolution's epilogue alone: one pass over pixels.
#include "_conv.h"

extern "C" bool run(const Arguments* arguments) {
    const Arguments a = *arguments;
    const Image image(a, false);
    const Int pixels = a.batch * a.height * a.width;
    return image.data && parallel(a.threads, pixels * a.channels, Finisher::room(a), [&](Worker worker) {
        const Int begin = worker.begin(pixels), count = worker.end(pixels) - begin;
        Finisher(a, worker)(image.data + begin * a.channels, a.channels, begin, count, 0, a.channels);
    });
}
