/* Rust's standard library takes its random numbers from this library, which Wine 8.0 lacks. */

#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *data, SIZE_T bytes) {
    return RtlGenRandom(data, (ULONG)bytes);
}
