@echo off
rem Runs the tests, after setting up .venv if need be. Arguments go to pytest. VENV names another environment.
setlocal
cd /d "%~dp0"
if not defined VENV set "VENV=.venv"

call scripts\install.cmd dev installed.toml
if errorlevel 1 exit /b 1
"%VENV%\Scripts\python.exe" -m pytest -n 2 %*
exit /b %errorlevel%
