/* commands.h: the subcommands. Each gets its own name as `argv[0]`, and returns the exit status. */
#ifndef KVR_CLI_COMMANDS_H
#define KVR_CLI_COMMANDS_H

int kvr_command_serve(int argc, char **argv);
int kvr_command_check(int argc, char **argv);
int kvr_command_init(int argc, char **argv);
int kvr_command_sim(int argc, char **argv);
int kvr_command_tap(int argc, char **argv);
int kvr_command_relay(int argc, char **argv);
int kvr_command_demo(int argc, char **argv);

#endif
