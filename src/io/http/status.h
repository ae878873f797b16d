/* status.h: HTTP's status codes. */
#ifndef KVR_IO_HTTP_STATUS_H
#define KVR_IO_HTTP_STATUS_H

enum {
    KVR_HTTP_CONTINUE = 100,
    KVR_HTTP_SWITCHING_PROTOCOLS = 101,
    KVR_HTTP_OK = 200,
    KVR_HTTP_NO_CONTENT = 204,
    KVR_HTTP_NOT_MODIFIED = 304,
    KVR_HTTP_BAD_REQUEST = 400,
    KVR_HTTP_UNAUTHORIZED = 401,
    KVR_HTTP_FORBIDDEN = 403,
    KVR_HTTP_NOT_FOUND = 404,
    KVR_HTTP_METHOD_NOT_ALLOWED = 405,
    KVR_HTTP_INTERNAL_SERVER_ERROR = 500,
    KVR_HTTP_NOT_IMPLEMENTED = 501,
    KVR_HTTP_SERVICE_UNAVAILABLE = 503
};

/* The reason phrase, such as "Not Found", or "Unknown". */
const char *kvr_http_reason(int status);

#endif
