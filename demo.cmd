@echo off
rem Runs examples\embed.py, after setting up .venv if need be. Arguments are sentences. VENV names another environment.
setlocal
cd /d "%~dp0"
if not defined VENV set "VENV=.venv"

call scripts\install.cmd examples installed-examples.toml
if errorlevel 1 exit /b 1
"%VENV%\Scripts\python.exe" examples\embed.py %*
exit /b %errorlevel%
