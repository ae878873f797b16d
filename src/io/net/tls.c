#include "io/net/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/status.h"
#include "core/base/text.h"

enum { RECHECK_S = 1, MAX_CA_FILES = 64, DAY_S = 86400, SELF_SIGNED_DAYS = 3650 };

/* An OpenSSL context, and the files that it was made from. */
typedef struct {
    SSL_CTX *context;
    char *paths[2];    /* a chain and its key; or a CA file; or none */
    uint64_t versions; /* a digest of the files' metadata, when they were last read */
    double checked_s;
} loaded;

struct kvr_certificate {
    loaded files;
};

typedef SSL_CTX *(*loader)(char *const paths[2], kvr_error *error);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards every `loaded` */
static loaded authorities[MAX_CA_FILES];

const char *kvr_tls_take_error(void) {
    unsigned long code = ERR_get_error();
    ERR_clear_error();
    const char *reason = ERR_GET_LIB(code) == ERR_LIB_SYS ? strerror(ERR_GET_REASON(code))
                                                          : ERR_reason_error_string(code);
    return reason ? reason : "an unknown error in OpenSSL";
}

/* Frees the context, and returns NULL. */
static SSL_CTX *fail(SSL_CTX *context, kvr_error *error, const char *what, const char *path) {
    kvr_error_set(error, "cannot %s %s: %s", what, path, kvr_tls_take_error());
    SSL_CTX_free(context);
    return NULL;
}

static SSL_CTX *new_context(const SSL_METHOD *method) {
    ERR_clear_error();
    SSL_CTX *context = SSL_CTX_new(method);
    if (context) {
        SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
        /* HTTP's own framing shows a cut message, and many peers close without an alert. */
        SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
        SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
        SSL_CTX_set_read_ahead(context, 1);
        SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF); /* tickets need none */
    }
    return context;
}

/* ---- Reloading ---- */

static uint64_t versions_of(char *const paths[2]) {
    uint64_t digest = 0;
    for (size_t i = 0; i < 2 && paths[i]; i++) {
        struct stat file = {0};
        stat(paths[i], &file);
        const uint64_t facts[] = {file.st_ino, (uint64_t)file.st_size,
                                  (uint64_t)file.st_ctim.tv_sec, (uint64_t)file.st_ctim.tv_nsec};
        for (size_t j = 0; j < sizeof facts / sizeof *facts; j++) {
            digest = (digest ^ facts[j]) * UINT64_C(0x9e3779b97f4a7c15);
        }
    }
    return digest;
}

static void unload(loaded *files) {
    SSL_CTX_free(files->context);
    free(files->paths[0]);
    free(files->paths[1]);
    *files = (loaded){0};
}

static bool load(loaded *files, const char *first, const char *second, loader read,
                 kvr_error *error) {
    *files = (loaded){.paths = {first ? strdup(first) : NULL, second ? strdup(second) : NULL},
                      .checked_s = kvr_now_s()};
    kvr_error_set(error, "out of memory");
    if (!first == !files->paths[0] && !second == !files->paths[1]) {
        files->versions = versions_of(files->paths);
        files->context = read(files->paths, error);
    }
    if (!files->context) {
        unload(files);
    }
    return files->context;
}

static void refresh(loaded *files, loader read) {
    double now_s = kvr_now_s();
    if (now_s < files->checked_s + RECHECK_S) {
        return;
    }
    files->checked_s = now_s;
    uint64_t versions = versions_of(files->paths);
    if (versions == files->versions) {
        return;
    }
    files->versions = versions;
    kvr_error error;
    SSL_CTX *context = read(files->paths, &error);
    if (context) {
        SSL_CTX_free(files->context);
        files->context = context;
        kvr_log(KVR_LOG_INFO, "reloaded %s", files->paths[0]);
    } else {
        kvr_log(KVR_LOG_WARN, "%s; the earlier one stays in use", error.message);
    }
}

/* ---- Servers ---- */

static int choose_protocol(SSL *session, const unsigned char **chosen, unsigned char *size,
                           const unsigned char *offered, unsigned offered_size, void *unused) {
    (void)unused;
    for (unsigned at = 0; at < offered_size; at += 1U + offered[at]) {
        kvr_text name = {(const char *)offered + at + 1, offered[at]};
        if (kvr_text_is(name, SSL_get_app_data(session))) {
            *chosen = offered + at + 1;
            *size = offered[at];
            return SSL_TLSEXT_ERR_OK;
        }
    }
    return SSL_TLSEXT_ERR_ALERT_FATAL;
}

static bool sign_self(SSL_CTX *context) {
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *certificate = X509_new();
    X509_NAME *name = certificate ? X509_get_subject_name(certificate) : NULL;
    bool ok = key && name && X509_set_version(certificate, X509_VERSION_3) &&
              ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate),
                                      (uint64_t)(kvr_clock_s(CLOCK_REALTIME) * 1e6)) &&
              X509_gmtime_adj(X509_getm_notBefore(certificate), -DAY_S) &&
              X509_time_adj_ex(X509_getm_notAfter(certificate), SELF_SIGNED_DAYS, 0, NULL) &&
              X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (const unsigned char *)"kvroute",
                                         -1, -1, 0) &&
              X509_set_issuer_name(certificate, name) && X509_set_pubkey(certificate, key) &&
              X509_sign(certificate, key, EVP_sha256()) &&
              SSL_CTX_use_certificate(context, certificate) && SSL_CTX_use_PrivateKey(context, key);
    X509_free(certificate);
    EVP_PKEY_free(key);
    return ok;
}

static SSL_CTX *read_certificate(char *const paths[2], kvr_error *error) {
    SSL_CTX *context = new_context(TLS_server_method());
    if (!context) {
        return fail(context, error, "start", "TLS");
    }
    SSL_CTX_set_alpn_select_cb(context, choose_protocol, NULL);
    if (!paths[0]) {
        return sign_self(context) ? context : fail(context, error, "make", "a certificate");
    }
    /* Without a passphrase, OpenSSL would ask the terminal for one. */
    SSL_CTX_set_default_passwd_cb_userdata(context, "");
    if (SSL_CTX_use_certificate_chain_file(context, paths[0]) != 1) {
        return fail(context, error, "read a PEM certificate from", paths[0]);
    }
    if (SSL_CTX_use_PrivateKey_file(context, paths[1], SSL_FILETYPE_PEM) != 1 ||
        SSL_CTX_check_private_key(context) != 1) {
        return fail(context, error, "read the certificate's unencrypted PEM key from", paths[1]);
    }
    return context;
}

kvr_certificate *kvr_certificate_new(const char *chain_path, const char *key_path,
                                     kvr_error *error) {
    if (!chain_path != !key_path) {
        kvr_error_set(error, "a certificate and its key must be given together");
        return NULL;
    }
    kvr_error_set(error, "out of memory");
    kvr_certificate *certificate = malloc(sizeof *certificate);
    if (certificate && !load(&certificate->files, chain_path, key_path, read_certificate, error)) {
        free(certificate);
        return NULL;
    }
    return certificate;
}

void kvr_certificate_free(kvr_certificate *certificate) {
    if (certificate) {
        unload(&certificate->files);
        free(certificate);
    }
}

double kvr_certificate_expiry_s(kvr_certificate *certificate) {
    struct tm expiry = {0};
    pthread_mutex_lock(&lock);
    refresh(&certificate->files, read_certificate);
    ASN1_TIME_to_tm(X509_get0_notAfter(SSL_CTX_get0_certificate(certificate->files.context)),
                    &expiry);
    pthread_mutex_unlock(&lock);
    return (double)timegm(&expiry);
}

SSL *kvr_tls_server_session(kvr_certificate *certificate, const char *alpn) {
    pthread_mutex_lock(&lock);
    refresh(&certificate->files, read_certificate);
    SSL *session = SSL_new(certificate->files.context);
    pthread_mutex_unlock(&lock);
    if (session) {
        SSL_set_app_data(session, (void *)alpn);
        SSL_set_accept_state(session);
    }
    return session;
}

/* ---- Clients ---- */

static SSL_CTX *read_authorities(char *const paths[2], kvr_error *error) {
    SSL_CTX *context = new_context(TLS_client_method());
    if (!context) {
        return fail(context, error, "start", "TLS");
    }
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    if (!paths[0]) {
        SSL_CTX_set_default_verify_paths(context);
        return context;
    }
    /* The file may name an intermediate authority, or the server's own certificate. */
    X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context), X509_V_FLAG_PARTIAL_CHAIN);
    return SSL_CTX_load_verify_locations(context, paths[0], NULL) == 1
               ? context
               : fail(context, error, "read PEM certificates from", paths[0]);
}

kvr_status kvr_ca_file_check(const char *path, kvr_error *error) {
    loaded files;
    bool ok = load(&files, path, NULL, read_authorities, error);
    unload(&files);
    return ok ? KVR_OK : KVR_EINVAL;
}

/* A fleet shares a few CA files, so each is read once. The least recently used makes way. */
static SSL_CTX *find_authorities(const char *ca_file, kvr_error *error) {
    loaded *oldest = authorities;
    for (loaded *files = authorities; files < authorities + MAX_CA_FILES; files++) {
        if (files->context && strcmp(files->paths[0] ? files->paths[0] : "", ca_file) == 0) {
            refresh(files, read_authorities);
            return files->context;
        }
        oldest = files->checked_s < oldest->checked_s ? files : oldest;
    }
    unload(oldest);
    load(oldest, ca_file[0] ? ca_file : NULL, NULL, read_authorities, error);
    return oldest->context;
}

static bool expect_host(SSL *session, const char *host) {
    SSL_set_hostflags(session, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    return X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), host) ||
           (SSL_set1_host(session, host) && SSL_set_tlsext_host_name(session, (void *)host));
}

SSL *kvr_tls_client_session(const char *host, const char *ca_file, kvr_error *error) {
    pthread_mutex_lock(&lock);
    SSL_CTX *context = find_authorities(ca_file, error);
    SSL *session = context ? SSL_new(context) : NULL;
    pthread_mutex_unlock(&lock);
    if (session && expect_host(session, host)) {
        SSL_set_connect_state(session);
        return session;
    }
    if (context) {
        fail(NULL, error, "start TLS with", host);
    }
    SSL_free(session);
    return NULL;
}
