/* The floor of UDP on loopback: a ping-pong between two spinning processes, with no reliability.
 *
 *   rawudp BYTES COUNT SERVER_CPU CLIENT_CPU
 *
 * The sockets are not connected, since one socket of the transport serves every peer. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(ok) ((ok) ? (void)0 : (perror(#ok), exit(1)))

enum { WARM_UP = 1000, TIMEOUT_S = 60 };

static double now_ns(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e9 + t.tv_nsec;
}

int main(int argc, char **argv)
{
    static char data[65000];
    if (argc != 5 || atoi(argv[1]) < 1 || atoi(argv[1]) > (int)sizeof data || atol(argv[2]) < 1) {
        fputs("usage: rawudp BYTES COUNT SERVER_CPU CLIENT_CPU\n", stderr);
        return 2;
    }
    long size = atoi(argv[1]), count = atol(argv[2]);
    struct sockaddr_in addresses[2];
    int sockets[2];
    for (int side = 0; side < 2; side++) {
        struct sockaddr *address = (struct sockaddr *)&addresses[side];
        socklen_t length = sizeof addresses[side];
        addresses[side] = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
        CHECK((sockets[side] = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0)) >= 0);
        CHECK(!bind(sockets[side], address, length) && !getsockname(sockets[side], address, &length));
    }

    pid_t child = fork();
    CHECK(child >= 0);
    int is_client = child != 0, own = sockets[is_client];
    const struct sockaddr *peer = (struct sockaddr *)&addresses[!is_client];
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[3 + is_client]), &cpus);
    CHECK(!sched_setaffinity(0, sizeof cpus, &cpus));
    alarm(TIMEOUT_S);

    double start = 0;
    for (long i = -WARM_UP; i < count; i++) {
        if (i == 0)
            start = now_ns();
        if (is_client)
            CHECK(sendto(own, data, size, 0, peer, sizeof addresses[0]) == size);
        while (recv(own, data, sizeof data, 0) < 0) {
        }
        if (!is_client)
            CHECK(sendto(own, data, size, 0, peer, sizeof addresses[0]) == size);
    }
    if (is_client) {
        printf("lat %ld B: %.1f ns one way\n", size, (now_ns() - start) / count / 2);
        wait(NULL);
    }
    return 0;
}
